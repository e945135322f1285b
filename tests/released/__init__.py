"""Records of each release's public interface, which later versions must keep.

Each release has a folder here. Its `*.yml` records list what users could see: commands, flags, config keys,
routes, fields and metrics. Its `files/` hold what users had stored. The tests observe today's code from the
outside and check that every recorded fact is still true, so an addition passes and a removal fails.
`test_command_line.py` covers what needs no server, and `tests/e2e/released/` covers the rest.

To record a new release, on the commit that is released:

1. Copy the newest folder to one named after the new version.
2. Add the new keys and choices to its `inputs.yml`, and new kinds of stored files to its `files/`. If there
   are new replies, add a request for each to `server.py`.
3. Run `python -m tests.released.record VERSION`, and commit the folder. Leave the older folders as they are.
"""
