"""How a fake program tells its job that it cannot go on. The program's own `except` catches neither."""


class Wait(BaseException):
    """For some seconds, for an answer to a prompt or a function call, or else for more on stdin."""

    def __init__(self, seconds=None, prompt=None, call=None):
        self.seconds, self.prompt, self.call = seconds, prompt, call


class Exit(BaseException):
    def __init__(self, code):
        self.code = code
