"""HTTP and websocket routes. Each HTTP route has an explicit `name`, which determines its OpenAPI operationId."""
