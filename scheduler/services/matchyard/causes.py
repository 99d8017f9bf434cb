"""The Causes service, which says why actions ran."""

from ....protos import causes_pb2
from ...builds.causes.explaining import Explainer
from ...transport.call import Call


class CausesService:
    DESCRIPTOR = causes_pb2.DESCRIPTOR.services_by_name["Causes"]

    def __init__(self, explainer: Explainer) -> None:
        self._explainer = explainer

    async def DiffJob(self, request: causes_pb2.DiffJobRequest, call: Call) -> causes_pb2.JobDiff:
        return await self._explainer.diff(request, call)

    async def ExplainBuild(self, request: causes_pb2.ExplainBuildRequest, call: Call) -> causes_pb2.BuildCauses:
        return await self._explainer.build(request, call)
