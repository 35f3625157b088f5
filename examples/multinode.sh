#!/bin/sh
# Trains a recipe on several machines. Run it on each, with its own NODE, from 0:
#
#     examples/multinode.sh NODE NODES HOST RECIPE [OPTION...]
#     examples/multinode.sh 0 2 trainer-0 llama3-8b --job.dump_folder /shared/llama3-8b
#
# HOST is the name or address of node 0. All nodes must see the same data and dump folder.
set -eu
if [ $# -lt 4 ]; then
    echo "usage: $0 NODE NODES HOST RECIPE [OPTION...]" >&2
    exit 2
fi
node=$1 nodes=$2 host=$3
shift 3

# Seconds that the ranks get after SIGTERM, to end their step and save it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"

exec torchrun \
    --nnodes "$nodes" --node-rank "$node" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$host" --master-port "${PORT:-29500}" --max-restarts "${RESTARTS:-3}" \
    -m torch_5d train "$@"
