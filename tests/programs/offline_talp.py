"""TALP-Pages' `talp` command, kept from fetching its badges from the internet."""

import io
from unittest import mock

from talp_pages.talp import main

with mock.patch("talp_pages.svg.badge.urlopen", lambda _: io.BytesIO(b"<svg/>")):
    main()
