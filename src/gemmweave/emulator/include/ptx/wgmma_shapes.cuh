// On a GPU this header is generated for each kernel. Here one template in ptx.cuh has every shape.
#pragma once
