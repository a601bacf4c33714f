"""The host and its devices.

`facts` identifies the host and checks its health. `gpus` lists the devices, and `leases` shares
them among workers and jobs. `residents` keeps one open between tests, in the processes of
`resident_supervisor`.
"""
