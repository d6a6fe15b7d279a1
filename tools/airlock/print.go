package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// printable escapes what could drive a terminal. Guests and other users write
// some of what we show.
func printable(text string, keepLines bool) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) || r == '\n' && keepLines {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// asJSON is a message as the HTTP API shows it.
type asJSON struct{ proto.Message }

func (m asJSON) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}.Marshal(m.Message)
}

func printJSON(v any) error {
	out := json.NewEncoder(os.Stdout)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(v)
}

// printList prints a table, or a JSON array.
func printList[M proto.Message](items []M, inJSON bool, header string, row func(M) []any) error {
	if inJSON {
		list := make([]asJSON, len(items))
		for i, item := range items {
			list[i] = asJSON{item}
		}
		return printJSON(list)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.ReplaceAll(header, " ", "\t"))
	for _, item := range items {
		var cells []string
		for _, cell := range row(item) {
			cells = append(cells, printable(fmt.Sprint(cell), false))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func showMiB(mib int32) string {
	if mib%1024 == 0 {
		return fmt.Sprint(mib/1024, "G")
	}
	return fmt.Sprint(mib, "M")
}

func showAge(since *timestamppb.Timestamp) time.Duration {
	return max(0, time.Since(since.AsTime()).Round(time.Second))
}

func showAfter(d *durationpb.Duration) string {
	if d.AsDuration() == 0 {
		return "never"
	}
	return "after " + d.AsDuration().String()
}

func showState(state fmt.Stringer) string { return strings.ToLower(state.String()) }

func showBytes(n int64) string { return units.BytesSize(float64(n)) }

func showTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return "-"
	}
	return t.AsTime().Format(time.RFC3339)
}
