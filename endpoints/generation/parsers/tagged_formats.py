"""The formats that put each argument between tags. Only a tool's schema gives the arguments their types."""

from endpoints.generation.parsers.tagged_calls import Element, TaggedCalls
from endpoints.generation.parsers.tool_format import ToolFormat


def _invocations(block: str, namespace: str = "") -> ToolFormat:
    def element(name: str) -> Element:
        return Element(f"<{namespace}{name} name=", (">",), f"</{namespace}{name}>")

    return TaggedCalls(
        f"<{block}>", f"</{block}>", element("invoke"), element("parameter"), quote='"', groups_calls=True
    ).tool_format()


# <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
QWEN3_CODER = TaggedCalls(
    "<tool_call>",
    "</tool_call>",
    Element("<function=", (">",), "</function>"),
    Element("<parameter=", (">",), "</parameter>"),
    value_padding="\n",
).tool_format("<function=")

# <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
# GLM-4.5 and Laguna XS put line breaks between the tags, and GLM-4.7 and Laguna S put none.
GLM4_5 = TaggedCalls(
    "<tool_call>",
    "</tool_call>",
    Element("", (), ""),
    Element("<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>"),
    gap="",
).tool_format()

# <minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>
MINIMAX_M2 = _invocations("minimax:tool_call")

# The same, with `atem:` before each tag's name. A call stands in a message of its own.
MUSE_GLIMMER = _invocations("atem:function_calls", "atem:")
