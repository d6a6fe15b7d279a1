// Package docs gives the gateway the part of the manual that it serves.
package docs

import _ "embed" // For the file below.

// OpenAPI describes the JSON routes.
//
//go:embed openapi.swagger.json
var OpenAPI []byte
