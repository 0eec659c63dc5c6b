"""Lets a flag that may be repeated take several values at once, as in `--text *.txt`."""

from typing import Any

from typer.core import TyperCommand

ARGUMENT_FROM_LIST = "kvcodec.argument_from_list"  # a key of `Context.meta`


class CommandWithLists(TyperCommand):
    """A list goes on until the next flag.

    If that leaves the command without its argument, the last word of the last list is taken for
    it. So `OUT --text a b` and `--text a b OUT` mean the same.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:  # typer does not export `ctx`'s
        parameters: list[Any] = self.params
        options = [each for each in parameters if each.param_type_name == "option"]
        takes_list = {flag: each.multiple for each in options for flag in each.opts}
        switches = {flag for each in options if each.is_flag for flag in each.opts}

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
                awaits_value = flag in takes_list and flag not in switches and not equals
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
