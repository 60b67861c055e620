"""Signing of the requests that code makes to AWS, or to a server that checks signatures as AWS does.

Code signs with a placeholder. The proxy throws that signature away and makes its own, so the real key is
never sent anywhere. botocore is imported only when the first request is signed.
"""
