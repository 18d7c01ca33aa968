"""A job that serves libtpu's metrics from tpu-info's own stubs. Each line of its input sets its duty cycle."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as services

GIB = 1 << 30
duty_cycle, chips = float(sys.argv[1]), int(sys.argv[2])


class Service(services.RuntimeMetricServiceServicer):
    def GetRuntimeMetric(self, request, _):
        def gauge(device):
            return {
                "tpu.runtime.hbm.memory.usage.bytes": {"as_int": (3 + device) * GIB},
                "tpu.runtime.hbm.memory.total.bytes": {"as_int": 32 * GIB},
                "tpu.runtime.tensorcore.dutycycle.percent": {"as_double": duty_cycle / (1 + device)},
            }[request.metric_name]

        rows = [{"attribute": {"value": {"int_attr": device}}, "gauge": gauge(device)} for device in range(chips)]
        return messages.MetricResponse(metric={"name": request.metric_name, "metrics": rows})


server = grpc.server(ThreadPoolExecutor(4))
services.add_RuntimeMetricServiceServicer_to_server(Service(), server)
port = os.environ["TPU_RUNTIME_METRICS_PORTS"].split(",")[0]
if "AS_USER" in os.environ:
    os.setuid(int(os.environ["AS_USER"]))
server.add_insecure_port(f"[::]:{port}")
server.start()
print(port, flush=True)
for line in sys.stdin:
    duty_cycle = float(line)
