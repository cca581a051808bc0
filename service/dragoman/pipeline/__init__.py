"""The API without a transport, shared by the server and the local client.

`dispatch.handle_request` is the entry point. Each RPC has one path: preprocess the request into
an engine job, submit it, and postprocess the results into a response (`execution.PreparedRequest`).
"""
