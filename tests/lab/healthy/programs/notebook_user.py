"""Opens a notebook's kernel in JupyterLab, trains in a cell, and leaves it open. After the seed come port and token."""

import json
import sys
import urllib.request
import uuid

import websocket

CELL = """
import torch
torch.set_num_threads(1)
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(torch.randn(50000, 512), 128):
    model(batch).square().mean().backward()
    optimizer.step()
"""
port, token = sys.argv[3:]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
kernel = json.load(direct.open(f"http://127.0.0.1:{port}/api/kernels?token={token}", b"{}"))["id"]
address = f"ws://127.0.0.1:{port}/api/kernels/{kernel}/channels?token={token}"
tab = websocket.create_connection(address, http_no_proxy=["127.0.0.1"])
header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "tab", "version": "5.3"}
content = {"code": CELL, "silent": False}
tab.send(json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}))
while text := tab.recv():
    if (message := json.loads(text))["msg_type"] == "execute_reply":
        print("the cell ended:", message["content"]["status"], flush=True)
