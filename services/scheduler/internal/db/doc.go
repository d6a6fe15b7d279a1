// Package db is what sqlc makes of the scheduler's named queries.
package db
