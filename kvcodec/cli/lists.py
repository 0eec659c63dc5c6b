"""Lets a flag that may be repeated take several values at once, as in `--text *.txt`."""

from typing import Any

from typer.core import TyperCommand

ARGUMENT_FROM_LIST = "kvcodec.argument_from_list"  # a key of `Context.meta`


class CommandWithLists(TyperCommand):
    """A command on which a list of values goes on until the next flag.

    If that leaves the command without its argument, the last word of the last list is taken for
    it. So `OUT --text a b` and `--text a b OUT` mean the same. Typer has no such option, so the
    words are rewritten to `--text a --text=b` before it parses them.
    """

    # Typer does not export the type of `ctx`, nor that of the parameters.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters: list[Any] = self.params
        options = [each for each in parameters if each.param_type_name == "option"]
        # Switches are left out, since they take no value at all.
        takes_list = {flag: o.multiple for o in options if not o.is_flag for flag in o.opts}

        words = list(args)
        further_values: dict[int, str] = {}  # by the word's index: the flag that it belongs to
        list_flag, awaits_value, has_argument = None, False, False
        for index, word in enumerate(words):
            flag, equals, _ = word.partition("=")
            if awaits_value:
                awaits_value = False
            elif word == "--":
                has_argument = True
                break
            elif word.startswith("-") and word != "-":
                awaits_value = flag in takes_list and not equals
                list_flag = flag if takes_list.get(flag) else None
            elif list_flag:
                further_values[index] = list_flag
            else:
                has_argument = True

        if further_values and not has_argument and len(options) < len(parameters):
            further_values.popitem()
            ctx.meta[ARGUMENT_FROM_LIST] = True
        for index, flag in further_values.items():
            words[index] = f"{flag}={words[index]}"
        return super().parse_args(ctx, words)
