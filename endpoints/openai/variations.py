"""The fields of a request that change what the model computes: guidance, and the choice of an adapter."""

from backends.requests import Request
from backends.served_model import ServedModel
from endpoints.body import Body


class VariationParameters(Body):
    pass


def vary(request: Request, parameters: VariationParameters, model: ServedModel) -> Request:
    return request
