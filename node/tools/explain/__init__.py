"""`node explain`: `gathering` fetches the signed reports, `explanation` works out from them why
a UID got what it got, and `wording` puts that in sentences."""
