"""How platform properties are read. The server, the bot and the client all read them with this code."""
