"""The Builds service, with which people find builds and read them."""

from ....protos import builds_pb2
from ...builds.listings import Listings
from ...builds.reading import BuildReader
from ...transport.call import Call


class BuildsService:
    DESCRIPTOR = builds_pb2.DESCRIPTOR.services_by_name["Builds"]

    def __init__(self, listings: Listings, reader: BuildReader) -> None:
        self._listings, self._reader = listings, reader

    async def ListBuilds(self, request: builds_pb2.ListBuildsRequest, call: Call) -> builds_pb2.BuildList:
        return await self._listings.builds(request, call)

    async def ListFlakyTests(self, request: builds_pb2.ListFlakyTestsRequest, call: Call) -> builds_pb2.FlakyTestList:
        return await self._listings.flaky_tests(request, call)

    async def GetBuild(self, request: builds_pb2.BuildName, call: Call) -> builds_pb2.Build:
        return await self._reader.build(request, call)

    async def ListTargets(self, request: builds_pb2.ListTargetsRequest, call: Call) -> builds_pb2.TargetList:
        return await self._reader.targets(request, call)

    async def ListOutputs(self, request: builds_pb2.ListOutputsRequest, call: Call) -> builds_pb2.OutputList:
        return await self._reader.outputs(request, call)

    async def ListTests(self, request: builds_pb2.ListTestsRequest, call: Call) -> builds_pb2.TestList:
        return await self._reader.tests(request, call)

    async def GetConsole(self, request: builds_pb2.GetConsoleRequest, call: Call) -> builds_pb2.Console:
        return await self._reader.console(request, call)
