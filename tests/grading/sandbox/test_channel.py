import os
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernel.grading.sandbox.channel import MAX_MESSAGE_BYTES, Channel

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(JSON, max_size=4))
def test_messages_arrive_as_sent(messages):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for message in messages:
            Channel(ours).send(message)
        assert [Channel(theirs).receive() for _ in messages] == messages


def test_a_descriptor_arrives_only_if_asked_for():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver = Channel(ours), Channel(theirs)
        for wanted in (False, True):
            sender.send("here", ours.fileno())
            assert receiver.receive(descriptor=wanted) == "here"
            assert (receiver.descriptor is not None) == wanted
        os.close(receiver.descriptor)


@pytest.mark.parametrize(
    ("size", "body", "error"),
    [
        (MAX_MESSAGE_BYTES + 1, b"", ValueError),
        (2, b"{]", ValueError),
        (50_000, b"[" * 50_000, ValueError),
        (9, b"1", EOFError),
    ],
    ids=["too long", "not JSON", "too deep", "cut off"],
)
def test_what_is_no_message_is_refused(size, body, error):
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall(struct.pack("<I", size) + body)
    with theirs, pytest.raises(error):
        Channel(theirs).receive()
