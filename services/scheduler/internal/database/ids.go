package database

import (
	"crypto/rand"
	"strings"
)

// IDLength is that of the random part of every id.
const IDLength = 20

// NewID makes a random id of lower-case letters and digits, after a prefix.
func NewID(prefix string) string { return prefix + strings.ToLower(rand.Text()[:IDLength]) }
