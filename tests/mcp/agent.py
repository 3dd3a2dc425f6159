import json


class Agent:
    """Calls tools as a model would, and decodes their replies."""

    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        self.text = result.content[0].text
        answer = json.loads(self.text)
        assert result.is_error == ("error" in answer)
        return answer

    async def tools(self):
        return {tool.name for tool in (await self.client.list_tools()).tools}

    async def hire_one(self, payload="x", **arguments):
        answer = await self("hire", **{"kind": "echo", "payloads": [payload], "reward": "1"} | arguments)
        return answer["jobs"][0]["job"]

    async def look(self, job):
        return (await self("wait", jobs=[job], seconds=0))["jobs"][0]
