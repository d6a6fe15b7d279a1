// Package jsonerr says which field of a JSON body is wrong, and what it should have been.
// The decoders' own errors give a column or a Go type instead.
package jsonerr

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
)

// wellKnown describes the messages whose JSON is not an object.
var wellKnown = map[protoreflect.FullName]string{
	"google.protobuf.Duration":  `a duration in seconds, as a string such as "90s" or "0.5s"`,
	"google.protobuf.Timestamp": `a time in RFC 3339 form, such as "2030-01-31T12:00:00Z"`,
	"google.protobuf.FieldMask": `field names in lowerCamelCase with commas between, such as "labels,expireTime"`,
}

// Proto explains why protojson, with these options, refused data with cause. Where no single
// field is to blame, as with two fields of one oneof, cause is clear already and is returned.
func Proto(options protojson.UnmarshalOptions, message protoreflect.MessageDescriptor, data []byte, cause error) error {
	if !json.Valid(data) {
		return cause
	}
	if err := (search{options}).inMessage(message, "", data); err != nil {
		return err
	}
	return cause
}

// search finds the first value that protojson refuses on its own.
type search struct{ options protojson.UnmarshalOptions }

func (s search) inMessage(message protoreflect.MessageDescriptor, path string, data []byte) error {
	var object map[string]json.RawMessage
	if json.Unmarshal(data, &object) != nil || object == nil {
		return mismatch(cmp.Or(path, "the body"), "an object", data)
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		at := strings.TrimPrefix(path+"."+name, ".")
		field := cmp.Or(message.Fields().ByJSONName(name), message.Fields().ByTextName(name))
		switch {
		case field == nil && !s.options.DiscardUnknown:
			return fmt.Errorf("unknown field %.200q", at)
		case field != nil && !s.fits(field, object[name]):
			return s.inField(field, at, object[name])
		}
	}
	return nil
}

func (s search) fits(field protoreflect.FieldDescriptor, value []byte) bool {
	alone := fmt.Appendf(nil, `{"%s":%s}`, field.JSONName(), value)
	return s.options.Unmarshal(alone, dynamicpb.NewMessage(field.ContainingMessage())) == nil
}

func (s search) inField(field protoreflect.FieldDescriptor, path string, data []byte) error {
	switch {
	case field.IsMap():
		return s.inMap(field, path, data)
	case field.IsList():
		return s.inList(field, path, data)
	}
	return s.inValue(field, path, data)
}

// maxSearched bounds the items of a list or map that are tried one by one.
const maxSearched = 10_000

func (s search) inMap(field protoreflect.FieldDescriptor, path string, data []byte) error {
	var object map[string]json.RawMessage
	if json.Unmarshal(data, &object) == nil && len(object) <= maxSearched {
		for _, key := range slices.Sorted(maps.Keys(object)) {
			if !s.fits(field, fmt.Appendf(nil, `{"key":%s}`, object[key])) {
				return s.inValue(field.MapValue(), fmt.Sprintf("%s[%.200q]", path, key), object[key])
			}
		}
	}
	return mismatch(path, "an object that has each name once, with "+describe(field.MapValue()), data)
}

func (s search) inList(field protoreflect.FieldDescriptor, path string, data []byte) error {
	var items []json.RawMessage
	if json.Unmarshal(data, &items) == nil && len(items) <= maxSearched {
		for i, item := range items {
			if !s.fits(field, fmt.Appendf(nil, "[%s]", item)) {
				return s.inValue(field, fmt.Sprintf("%s[%d]", path, i), item)
			}
		}
	}
	return mismatch(path, "an array, each item "+describe(field), data)
}

func (s search) inValue(field protoreflect.FieldDescriptor, path string, data []byte) error {
	if message := field.Message(); message != nil && wellKnown[message.FullName()] == "" {
		return s.inMessage(message, path, data)
	}
	if field.Kind() == protoreflect.StringKind && data[0] == '"' {
		return fmt.Errorf("%s: the string is not valid UTF-8", path)
	}
	return mismatch(path, describe(field), data)
}

func describe(field protoreflect.FieldDescriptor) string {
	switch field.Kind() {
	case protoreflect.MessageKind:
		return cmp.Or(wellKnown[field.Message().FullName()], "an object")
	case protoreflect.EnumKind:
		var names []string
		for i := range field.Enum().Values().Len() {
			names = append(names, fmt.Sprintf("%q", field.Enum().Values().Get(i).Name()))
		}
		return "one of " + strings.Join(names, ", ")
	case protoreflect.BoolKind:
		return "true or false"
	case protoreflect.StringKind:
		return "a string"
	case protoreflect.BytesKind:
		return "a string in base64"
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		return "a number"
	}
	return "a whole number that fits in " + field.Kind().String()
}

// mismatch quotes only a short value. A long one may be a secret or a file.
func mismatch(path, want string, got []byte) error {
	const shortBytes = 24
	if len(got) > shortBytes {
		return fmt.Errorf("%s: want %s", path, want)
	}
	return fmt.Errorf("%s: want %s, got %s", path, want, got)
}

// Struct explains an error of encoding/json. within names the field whose value was decoded, if any.
func Struct(within string, cause error) error {
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](cause)
	if !ok {
		return fmt.Errorf("%s is not valid JSON: %w", cmp.Or(within, "the body"), cause)
	}
	var path []string
	for name := range strings.FieldsFuncSeq(within+"."+wrong.Field, func(r rune) bool { return r == '.' }) {
		// A field with no tag is reported by its Go name.
		path = append(path, strings.ToLower(name[:1])+name[1:])
	}
	at := cmp.Or(strings.Join(path, "."), "the body")
	return fmt.Errorf("%s: want %s, got %s", at, describeType(wrong.Type), wrong.Value)
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Pointer:
		return describeType(t.Elem())
	case reflect.Struct, reflect.Map:
		return "an object"
	case reflect.Slice, reflect.Array:
		return "an array"
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Float32, reflect.Float64:
		return "a number"
	}
	return "a whole number that fits in " + t.Kind().String()
}
