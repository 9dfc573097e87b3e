"""The HTTP and websocket API. Routes validate requests, call `omnimask.tasks` and format the results."""
