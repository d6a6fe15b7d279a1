// Package airlockv1 (imported as rest) is what grpc-gateway makes of the API's HTTP annotations.
package airlockv1
