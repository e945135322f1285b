"""What every protocol shares, from request fields to engine requests and from engine outputs to text.

It runs in the API process. Start with `pipeline`, which lists the steps of a request.
"""
