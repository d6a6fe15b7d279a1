// Package sql holds the record's schema, and the queries from which package db is generated.
package sql

import "embed"

// Migrations has the folder "migrations".
//
//go:embed migrations/*.sql
var Migrations embed.FS
