"""The ways in: the command line (`cli`), the public functions (`api`), and the `sitecustomize`
folder (`site`) through which a command of ours reaches the processes of a user's job."""
