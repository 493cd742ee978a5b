"""Whether a peer's address leads anywhere. Sharing a subnet does not prove that there is a cable."""

import asyncio

DISCARD_PORT = 9
TIMEOUT_S = 1.5


async def reachable(addresses: list[str]) -> list[str]:
    answers = await asyncio.gather(*map(_answers, addresses))
    return [address for address, answer in zip(addresses, answers, strict=True) if answer]


async def _answers(address: str) -> bool:
    """A refusal is an answer too, so nothing has to listen, and unlike ping this needs no privilege."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(address, DISCARD_PORT), TIMEOUT_S)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
