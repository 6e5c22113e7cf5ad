"""One of two torchrun nodes on this host: `torchrun_agent.py NODE PORT DESCRIPTOR ARGUMENT...`.

torchrun shares a store that its process already has on that port, and this one listens on the loopback interface.
"""

import sys

import torch.distributed.run

node, port, descriptor = map(int, sys.argv[1:4])
if node == 0:
    store = torch.distributed.TCPStore("127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=descriptor)
options = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port} -m gradcheck_cli diagnose"
torch.distributed.run.main([*options.split(), *sys.argv[4:]])
