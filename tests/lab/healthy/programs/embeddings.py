"""Serves embeddings with Flask, under gunicorn. Requests differ much in size."""

import flask
import torch
import transformers

torch.set_num_threads(1)
model = transformers.BertModel(transformers.BertConfig(hidden_size=192, num_hidden_layers=3)).eval()
app = flask.Flask(__name__)


@app.post("/embed")
def embed():
    with torch.inference_mode():
        return model(torch.randint(30000, (1, flask.request.json["size"]))).pooler_output[0].tolist()
