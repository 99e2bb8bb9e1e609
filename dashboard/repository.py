"""Where the source can be read on the web, for the site's links to it and to its diffs."""

import re

from .files import BadInput
from .programs import output_of

# A URL's user, password and SSH port are left behind, since the site is public.
HTTP = re.compile(r"(https?://)(?:[^/]*@)?([^/@]+)/([^?#]+)")
SSH = re.compile(r"ssh://(?:[^/]*@)?([^/:]+)(?::\d+)?/(.+)|(?:[^/]*@)?([^/:]+):(?!//)(.+)")


def web_address(remote: str) -> str:
    """Of a git remote, by its name or URL. Empty if there is none, or if it is a folder."""
    try:
        url = output_of("git", "ls-remote", "--get-url", "--", remote).strip()
    except BadInput:
        url = remote
    url = url.rstrip("/").removesuffix(".git")
    if found := HTTP.fullmatch(url):
        return f"{found[1]}{found[2]}/{found[3]}"
    if found := SSH.fullmatch(url):
        return "https://" + "/".join(filter(None, found.groups()))
    return ""
