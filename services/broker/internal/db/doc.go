// Package db is what sqlc makes of the broker's named queries.
package db
