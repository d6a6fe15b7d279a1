-- +goose NO TRANSACTION
-- +goose Up
ALTER TYPE sandbox_state ADD VALUE IF NOT EXISTS 'restarting';
