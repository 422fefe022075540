import signal
import time

import pytest
from pydantic import BaseModel, model_serializer

from amis.cli.interrupts import interruptible


class Interrupted(BaseModel):
    @model_serializer
    def write(self):
        signal.raise_signal(signal.SIGTERM)


class InterruptedFinaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_an_interrupt_that_a_library_wraps_is_still_an_interrupt():
    with pytest.raises(KeyboardInterrupt), interruptible():
        Interrupted().model_dump()


def test_an_interrupt_in_a_finaliser_is_not_lost():
    with pytest.raises(KeyboardInterrupt), interruptible():
        InterruptedFinaliser()
        for _ in range(3000):
            time.sleep(0.01)


def test_other_errors_pass_as_they_are():
    with pytest.raises(ValueError, match="mine"), interruptible():
        raise ValueError("mine")
