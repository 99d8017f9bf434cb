"""The standard protocols: the Remote Execution API, ByteStream, Operations and the Bots API."""
