// CUDA graphs, for driver.cc. Only a chain of kernels, in the order that they were added, is accepted.
#pragma once

struct CUgraphNode_st {
  size_t position;
  bool follows_previous;
  CUDA_KERNEL_NODE_PARAMS launch;
  std::vector<uint64_t> words;

  void set(const CUDA_KERNEL_NODE_PARAMS &given) {
    launch = given;
    words.resize(strlen(((const Entry *)given.func)->parameters));
    for (size_t index = 0; index < words.size(); index++) words[index] = *(uint64_t *)given.kernelParams[index];
  }
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

CUresult cuGraphCreate(CUgraph *graph, unsigned) { return *graph = new CUgraph_st, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, CUDA_SUCCESS; }

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *, size_t,
                              const CUDA_KERNEL_NODE_PARAMS *launch) {
  ENTER;
  *node = &graph->nodes.emplace_back(CUgraphNode_st{graph->nodes.size(), graph->nodes.empty()});
  return (*node)->set(*launch), CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *edge,
                                size_t count) {
  bool is_early = edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  if (count != 1 || (*from)->position + 1 != (*to)->position) return CUDA_ERROR_INVALID_VALUE;
  if (is_early != (edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)) return CUDA_ERROR_INVALID_VALUE;
  if (is_early && architecture() < 90) return CUDA_ERROR_INVALID_VALUE;
  return (*to)->follows_previous = true, CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long) {
  ENTER;
  if (getenv("EMULATED_NO_GRAPHS")) return CUDA_ERROR_OUT_OF_MEMORY;
  for (const auto &node : graph->nodes) {
    if (!node.follows_previous) return CUDA_ERROR_INVALID_VALUE;
  }
  return *executable = new CUgraphExec_st{*graph}, CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *launch) {
  ENTER;
  return graph->nodes[node->position].set(*launch), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  ENTER;
  graph_launches++;
  for (auto &node : graph->nodes) {
    std::vector<void *> parameters;
    for (uint64_t &word : node.words) parameters.push_back(&word);
    const auto &k = node.launch;
    CUresult status = cuLaunchKernel(k.func, k.gridDimX, k.gridDimY, k.gridDimZ, k.blockDimX, k.blockDimY, k.blockDimZ,
                                     k.sharedMemBytes, stream, parameters.data(), k.extra);
    if (status) return status;
  }
  return CUDA_SUCCESS;
}
