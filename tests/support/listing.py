"""What a stand-in server says of its model."""


def listing(card):
    """An `override` that answers /v1/models with this entry, as it is at the time."""

    def override(handler):
        if is_asked := handler.path == "/v1/models":
            handler.send(200, {"data": [card]})
        return is_asked

    return override
