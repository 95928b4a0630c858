# PKG_CONFIG_PATH=PREFIX/lib/pkgconfig make
CFLAGS += $(shell pkg-config --cflags hetu-runtime)
LDLIBS += $(shell pkg-config --libs hetu-runtime)
LDFLAGS += -Wl,-rpath,$(shell pkg-config --variable=libdir hetu-runtime)

all_reduce: all_reduce.c
