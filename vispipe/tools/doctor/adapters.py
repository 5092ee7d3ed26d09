"""Lists wgpu's adapters, with their limits and the results of their self-tests."""

import importlib.util
from collections.abc import Iterator

from vispipe.backends.wgpu import driver
from vispipe.backends.wgpu.self_test import renewed_result
from vispipe.base.errors import DeviceError
from vispipe.tools.doctor import self_test
from vispipe.tools.doctor.findings import Finding, failure_of, pip


def examine() -> Iterator[Finding]:
    if not importlib.util.find_spec("wgpu"):
        yield Finding("wgpu", "ok", 'not installed; only device="wgpu" needs it')
    elif failure := failure_of("from vispipe.backends.wgpu import driver; driver.adapters()"):
        yield Finding("wgpu", "problem", failure, pip("install", "--force-reinstall", "wgpu"))
    elif not driver.adapters():
        yield Finding("wgpu", "note", driver.NO_ADAPTER)
    else:
        for index in range(len(driver.adapters())):
            finding = _adapter(index)
            yield finding
            if finding.status == "ok":
                yield self_test.on_adapter(finding.name)


def _adapter(index: int) -> Finding:
    adapter = driver.adapters()[index]
    try:
        fault = renewed_result(driver.connect(index))
    except DeviceError as error:
        fault = str(error)
    limits = f"{adapter.binding_bytes / 2**20:,.0f} MiB a binding"
    limits += f", {adapter.workgroups:,} workgroups a dispatch"
    outcome = f"refused: {fault}" if fault else "it passes the probe"
    return Finding(f"wgpu:{index}", "problem" if fault else "ok", f"{adapter}; {limits}; {outcome}")
