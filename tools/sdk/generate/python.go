package main

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/compiler/protogen"
)

var python = language{text: "str", number: "int", boolean: "bool", list: "list[%s]", table: "dict[str, %s]"}

// writeDocstring escapes what would end the string early.
func writeDocstring(out *protogen.GeneratedFile, indent string, comments protogen.Comments) {
	if comments == "" {
		return
	}
	text := strings.NewReplacer(`\`, `\\`, `"""`, `\"\"\"`).Replace(strings.Join(linesOf(comments), "\n"+indent))
	if strings.HasSuffix(text, `"`) {
		text += " "
	}
	out.P(indent, `"""`, text, `"""`)
}

func (a *api) writePythonModels(out *protogen.GeneratedFile) {
	out.P("# ", notice)
	out.P(`"""The API's messages, as its JSON has them. Bytes, times, durations and 64-bit numbers are text."""

from __future__ import annotations

from typing import Literal, TypedDict
`)
	for _, enum := range a.enums {
		out.P(nameOf(enum.Desc), " = Literal[\n    ", strings.Join(quotedValues(enum), ",\n    "), ",\n]")
	}
	for _, message := range a.messages {
		out.P("\n\nclass ", nameOf(message.Desc), "(TypedDict, total=False):")
		writeDocstring(out, "    ", message.Comments.Leading)
		if len(message.Fields) == 0 {
			out.P("    pass")
		}
		for _, field := range message.Fields {
			fieldType := python.typeOf(field.Desc)
			if isNullable(field.Desc) {
				fieldType += " | None"
			}
			out.P("    ", field.Desc.Name(), ": ", fieldType)
			writeDocstring(out, "    ", field.Comments.Leading)
		}
	}
}

func (a *api) writePythonCalls(out *protogen.GeneratedFile) {
	out.P("# ", notice)
	out.P(`"""A method for each of the API's JSON routes."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, cast

from .. import models
from .transport import AsyncTransport

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncApi:
    """Each method takes its request's fields by name. Those that start with iter_ go through all the pages of a list."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport`)
	for _, r := range a.routes {
		name := snakeCase(r.GoName)
		parameters := "self, **request: Unpack[models." + nameOf(r.Input.Desc) + "]"
		call := fmt.Sprintf("await self._transport.call(%q, %q, %q, request)", r.verb, r.path, r.body)
		answer := "None"
		if !r.answersNothing() {
			answer = "models." + nameOf(r.Output.Desc)
			call = "answer = " + call + "\n        return cast(" + answer + ", answer)"
		}
		out.P("\n    async def ", name, "(\n        ", parameters, "\n    ) -> ", answer, ":")
		writeDocstring(out, "        ", r.Comments.Leading)
		out.P("        ", call)
		if items := r.items(); items != nil {
			item := "models." + python.typeOfOne(items.Desc)
			out.P("\n    def iter_", strings.TrimPrefix(name, "list_"), "(\n        ", parameters, "\n    ) -> AsyncIterator[", item, "]:")
			out.P(fmt.Sprintf("        return self._transport.pages(%q, %q, request)", r.path, items.Desc.Name()))
		}
	}
}
