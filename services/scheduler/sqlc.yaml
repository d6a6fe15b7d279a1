version: "2"
sql:
  - engine: postgresql
    schema: sql/migrations
    queries: sql/queries
    gen:
      go:
        package: db
        out: internal/db
        sql_package: pgx/v5
        emit_pointers_for_null_types: true
        omit_unused_structs: true
        overrides:
          - db_type: timestamptz
            go_type: time.Time
          - db_type: timestamptz
            nullable: true
            go_type: {import: time, type: Time, pointer: true}
        # The table "images" holds captures. Its name stays, since two releases share the schema in an upgrade.
        rename:
          image: Capture
          image_id: StoredCaptureID
          load_id: LoadingCaptureID
          capture_id: PendingCaptureID
          loaded_id: LoadedCaptureID
          kept_ids: KeptCaptureIDs
