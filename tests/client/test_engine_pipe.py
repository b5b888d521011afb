import asyncio
import multiprocessing

from trunkline.client.engine_client import MAX_UNDELAYED_SEQUENCES
from trunkline.client.local_client import LocalEngineClient
from trunkline.client.message_pipe import MAX_INLINE_MESSAGE_BYTES, MessagePipe
from trunkline.protocol.cache_control import CacheReport
from trunkline.protocol.outputs import EngineOutput
from trunkline.protocol.request import EngineInfo, Request, SamplingParams


def test_sending_does_not_wait_for_the_peer_and_large_messages_keep_their_order():
    messages = [1, list(range(MAX_INLINE_MESSAGE_BYTES)), 2, b"a" * (4 << 20), 3]
    connection, peer = multiprocessing.Pipe()

    def echo_messages():
        for message in [peer.recv() for _ in messages]:
            peer.send(message)
        peer.close()

    async def run():
        received, disconnected = [], asyncio.Event()
        pipe = MessagePipe(connection, received.append, disconnected.set)
        pipe.attach_to_loop()
        for message in messages:
            pipe.send_message(message)
        await asyncio.to_thread(echo_messages)
        await disconnected.wait()
        return received

    assert asyncio.run(run()) == messages


def list_woken_steps(stream_count):
    """Return, for a first, three middle and a last token in one loop iteration, whether each woke its stream."""
    connection, peer = multiprocessing.Pipe()
    peer.send(EngineInfo(99, 99, 99, {}))
    client = LocalEngineClient(connection, None)

    async def run():
        queue, *_ = [client.submit_requests([Request(index, [1], SamplingParams())]) for index in range(stream_count)]
        woken_steps = []
        for fields in ((None, CacheReport()), (None,), (None,), (None,), ("stop",)):
            client._handle_message([EngineOutput(0, 1, *fields)])
            woken_steps.append(queue.ready_event.is_set())
            if len(woken_steps) == 4 and not woken_steps[-1]:
                assert len(await queue.get_outputs()) == 2
            elif woken_steps[-1]:
                await queue.get_outputs()
        return woken_steps

    return asyncio.run(run())


def test_tokens_are_delayed_only_under_load_and_never_the_first_or_last():
    assert list_woken_steps(MAX_UNDELAYED_SEQUENCES) == [True] * 5
    assert list_woken_steps(MAX_UNDELAYED_SEQUENCES + 1) == [True, True, False, False, True]
