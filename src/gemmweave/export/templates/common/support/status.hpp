// Failures. They are exceptions inside the library, and a status at its edge.
//
// The support headers use unnamed namespaces, so that several exports link into one program.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>

namespace {

enum class Status { success, invalid_argument, small_workspace, unsupported_device, device_error };

thread_local char last_error[320];

[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fail(Status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  throw status;
}

template <class Public, class Work>
Public status_of(Work work) {
  try {
    work();
    return Public(Status::success);
  } catch (Status status) {
    return Public(status);
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    return Public(Status::device_error);
  }
}

}  // namespace
