"""Other tools' transcripts, rewritten as the messages that `ChatReader` reads.

What a module here does not know, it passes on unchanged or reports, so that no call is dropped unseen.
"""
