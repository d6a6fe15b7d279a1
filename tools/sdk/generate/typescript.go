package main

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/compiler/protogen"
)

var typeScript = language{text: "string", number: "number", boolean: "boolean", list: "%s[]", table: "Record<string, %s>"}

// writeComment escapes what would end the comment early.
func writeComment(out *protogen.GeneratedFile, indent string, comments protogen.Comments) {
	if comments != "" {
		text := strings.Join(linesOf(comments), "\n"+indent+" * ")
		out.P(indent, "/** ", strings.ReplaceAll(text, "*/", `*\/`), " */")
	}
}

func (a *api) writeTypeScriptModels(out *protogen.GeneratedFile) {
	out.P("// ", notice)
	out.P("// The API's messages, as its JSON has them. Bytes, times, durations and 64-bit numbers are text.")
	for _, enum := range a.enums {
		out.P("\nexport type ", nameOf(enum.Desc), " =\n  | ", strings.Join(quotedValues(enum), "\n  | "), ";")
	}
	for _, message := range a.messages {
		out.P()
		writeComment(out, "", message.Comments.Leading)
		out.P("export interface ", nameOf(message.Desc), " {")
		for _, field := range message.Fields {
			name, fieldType := string(field.Desc.Name()), typeScript.typeOf(field.Desc)
			if isNullable(field.Desc) {
				fieldType += " | null"
			}
			// An answer leaves out optional fields that are unset, and all but one of a oneof.
			if field.Desc.ContainingOneof() != nil {
				name += "?"
			}
			writeComment(out, "  ", field.Comments.Leading)
			out.P("  ", name, ": ", fieldType, ";")
		}
		out.P("}")
	}
}

func (a *api) writeTypeScriptCalls(out *protogen.GeneratedFile) {
	out.P("// ", notice)
	out.P(`import type * as models from "./models.js";
import type { CallOptions, Transport } from "./transport.js";

/** A message in which any field may be left out. */
export type Input<T> = T extends (infer Item)[]
  ? Input<Item>[]
  : T extends object
    ? { [Field in keyof T]?: Input<T[Field]> }
    : T;

/** A method for each of the API's JSON routes. Those that start with iter go through all the pages of a list. */
export class Api {
  readonly #transport: Transport;

  constructor(transport: Transport) {
    this.#transport = transport;
  }`)
	for _, r := range a.routes {
		parameters := "request: Input<models." + nameOf(r.Input.Desc) + "> = {}, options?: CallOptions"
		answer, keyword := "models."+nameOf(r.Output.Desc), "return"
		if r.answersNothing() {
			answer, keyword = "void", "await"
		}
		out.P()
		writeComment(out, "  ", r.Comments.Leading)
		out.P("  async ", strings.ToLower(r.GoName[:1]), r.GoName[1:], "(", parameters, "): Promise<", answer, "> {")
		out.P(fmt.Sprintf("    %s this.#transport.call(%q, %q, %q, request, options);\n  }", keyword, r.verb, r.path, r.body))
		if items := r.items(); items != nil {
			item := "models." + typeScript.typeOfOne(items.Desc)
			out.P("\n  iter", strings.TrimPrefix(r.GoName, "List"), "(", parameters, "): AsyncIterable<", item, "> {")
			out.P(fmt.Sprintf("    return this.#transport.pages(%q, %q, request, options);\n  }", r.path, items.Desc.Name()))
		}
	}
	out.P("}")
}
