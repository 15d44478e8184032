// Compiled after a kernel's source. CALL calls the kernel with the harness's buffers.
extern "C" {
extern const unsigned long arguments_size = sizeof(Arguments);

void run_thread(void** buffers, uint group, uint member, uint members) { CALL; }
}
