"""The llguidance grammars that make a model write calls in its own format."""

from intarsia.server.tool_parsers.grammars.arguments import arguments_rule
from intarsia.server.tool_parsers.grammars.lark import LarkWriter
from intarsia.server.tool_parsers.schemas import SCHEMA_ERRORS, FunctionSchemas
from intarsia.server.tool_parsers.tool_format import CallSyntax, ToolFormat
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.types.errors import InputError

_CALL_NUMBER = " /[0-9]{1,6}/ "


def calls_only_grammar(
    tool_format: ToolFormat, schemas: FunctionSchemas, allow_parallel: bool, tokenizer: Tokenizer
) -> str:
    """Returns a grammar for an output that has nothing but calls."""
    lark = LarkWriter(tool_format.markers, tokenizer)
    return lark.grammar(start=_calls_rule(tool_format, schemas, allow_parallel, lark))


def text_and_calls_grammar(tool_format: ToolFormat, schemas: FunctionSchemas, tokenizer: Tokenizer) -> str | None:
    """Returns a grammar for free text in which each call fits its schema.

    It returns None unless calls begin with a token of their own.
    """
    lark = LarkWriter(tool_format.markers, tokenizer)
    start_token = lark.marker_ids.get(tool_format.start_tag)
    syntax = _syntax_for(tool_format, lark)
    if start_token is None or not (syntax.before + syntax.call).startswith(tool_format.start_tag):
        return None
    # Only calls that share one start tag need a rule for a series. The others are text with calls in it.
    calls = _calls_rule(tool_format, schemas, allow_parallel=bool(syntax.before), lark=lark)
    any_other_token = f"<[^{start_token}]>"
    return lark.grammar(start=f"({any_other_token} | {calls})*")


def _calls_rule(tool_format: ToolFormat, schemas: FunctionSchemas, allow_parallel: bool, lark: LarkWriter) -> str:
    syntax = _syntax_for(tool_format, lark)
    head, _, tail = syntax.call.partition("$arguments")
    alternatives = []
    for name, schema in schemas.items():
        try:
            arguments = arguments_rule(syntax.arguments, schema, lark)
        except InputError:
            raise
        except SCHEMA_ERRORS as error:
            raise InputError(f"The parameters of {name} cannot be used: {str(error)[:500]}.", "tools") from None
        header = _CALL_NUMBER.join(lark.text(piece, name=name) for piece in head.split("$number"))
        alternatives.append(f"{header} {arguments} {lark.text(tail)}")

    calls = lark.rule(" | ".join(alternatives))
    if allow_parallel and syntax.separator is not None:
        calls += f" ({lark.text(syntax.separator)} {calls})*"
    return lark.rule(f"{lark.text(syntax.before)} {calls} {lark.text(syntax.after)}")


def _syntax_for(tool_format: ToolFormat, lark: LarkWriter) -> CallSyntax:
    if tool_format.older_syntax and tool_format.inner_markers[0] not in lark.marker_ids:
        return tool_format.older_syntax
    return tool_format.syntax
