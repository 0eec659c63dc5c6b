import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor

from setuptools import setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles the C files side by side. `--parallel` does so only for separate extensions."""

    def build_extensions(self):
        compile_files = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_files([source], **options), sources)
                return [name for (name,) in objects]

        self.compiler.compile = compile_each
        super().build_extensions()


# cffi keeps to the stable ABI, so one wheel serves every Python that has it.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    cffi_modules=["native/build.py:builder"],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {},
)
