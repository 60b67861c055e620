"""The supervisor's entry point in a pod."""

from ..supervisor import main as supervisor
from .pipe import PodPipe


def main() -> None:
    supervisor.main(PodPipe)
