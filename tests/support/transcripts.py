from oracle.types.transcript import Transcript, Turn


def saying(text, **fields):
    return Transcript(turns=(Turn(answer=text),), **fields)
