"""`piecework mcp`: the market as tools for an AI agent."""
