// Package paging is what all paged lists do alike.
package paging

import (
	"cmp"
	"strconv"

	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// DefaultSize is that of a page for which the caller gave none.
	DefaultSize = 100
	// MaxSize is the most entries that a page holds.
	MaxSize = 1000
	// MaxBytes ends a page early, so that it fits a gRPC client's default limit.
	MaxBytes = 2 << 20
)

// Size is that of the page that a caller gets.
func Size(asked int32) int32 { return min(cmp.Or(asked, DefaultSize), MaxSize) }

// ErrToken is the error for a token that we did not give out.
func ErrToken(token string) error {
	return apierr.Invalid.New("page_token: %q is not the next_page_token of an earlier page", token)
}

// Token names the page that follows a sequence number.
func Token(after int64) string { return strconv.FormatInt(after, 10) }

// ParseToken undoes Token. An empty token is the first page's.
func ParseToken(token string) (after int64, err error) {
	after, err = strconv.ParseInt(cmp.Or(token, "0"), 10, 64)
	if err != nil {
		return 0, ErrToken(token)
	}
	return after, nil
}

// Cut takes the rows of a query that asked for one more than size. It returns the
// page, and if more follow, the token of its last row.
func Cut[Row any](rows []Row, size int32, tokenOf func(last Row) string) (page []Row, next string) {
	if len(rows) <= int(size) {
		return rows, ""
	}
	return rows[:size], tokenOf(rows[size-1])
}
