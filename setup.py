import sysconfig

from setuptools import setup

# cffi keeps to the stable ABI, so one wheel serves every Python that has it.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    cffi_modules=["native/build.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {},
)
